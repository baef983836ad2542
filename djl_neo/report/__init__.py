"""What a build measured: the quality gate, report.json and report.html."""
