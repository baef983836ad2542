"""Where DJL Serving's jars are: in an installation, or fetched once with Maven."""

import logging
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from djl_neo.errors import InputError, NeoError
from djl_neo.planning.image import OLDEST_IMAGE

logger = logging.getLogger(__name__)

MAVEN_VERSIONS = ("0.36.0", "0.34.0", "0.33.0")
USUAL_PARENT = Path("/usr/local")  # of djl-serving-VERSION, in the LMI images and from the Debian package
# The server's other engines, which download native code as they start.
UNUSED = ("model-zoo", "pytorch-model-zoo", "tensorflow-model-zoo", "tokenizers", "xgboost")

POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>djl_neo</groupId><artifactId>server</artifactId><version>1</version>
  <dependencies><dependency>
    <groupId>ai.djl.serving</groupId><artifactId>serving</artifactId><version>{version}</version>
    <exclusions>{exclusions}</exclusions>
  </dependency></dependencies>
</project>
"""
EXCLUSION = "<exclusion><groupId>*</groupId><artifactId>{}</artifactId></exclusion>"


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    java = (home and shutil.which("java", path=os.path.join(home, "bin"))) or shutil.which("java")
    if not java:
        raise NeoError("DJL Serving needs Java, and there is none in JAVA_HOME or on the PATH; install Java 17")
    return os.path.abspath(java)


def find_installation(given: Path | None) -> Path:
    """A folder whose `lib` holds the server: the one named, else the usual one, else one that Maven fills."""
    for origin, named in (("--djl-home ", given), ("DJL_SERVING_HOME=", os.environ.get("DJL_SERVING_HOME"))):
        if named:
            return _checked(Path(named).expanduser().absolute(), f"{origin}{named}")
    downloads = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "djl_neo_server"
    for parent in (USUAL_PARENT, downloads):
        newest = max(parent.glob("djl-serving-*"), key=server_version, default=None)
        if newest and server_version(newest) >= OLDEST_IMAGE:
            return _checked(newest, str(newest))
    return _fetch(downloads)


def server_version(home: Path) -> tuple[int, ...]:
    """The major and minor version of the server's jar, or () where there is none."""
    matches = (re.match(r"serving-(\d+)\.(\d+)", jar.name) for jar in (home / "lib").glob("serving-*.jar"))
    return max(((int(match[1]), int(match[2])) for match in matches if match), default=())


def _checked(home: Path, origin: str) -> Path:
    version = server_version(home)
    if not version:
        raise InputError(f"{origin} has no lib/serving-VERSION.jar; name the folder of a DJL Serving installation")
    if version < OLDEST_IMAGE:
        raise InputError(
            f"{origin} is DJL Serving {version[0]}.{version[1]}, which has no async mode; use 0.33 or later"
        )
    if not any((home / "lib").glob("netty-transport-native-*.jar")):
        raise InputError(
            f"{origin} lacks Netty's native transport, so its workers would listen on every network interface; "
            "use a complete installation"
        )
    return home


def _fetch(downloads: Path) -> Path:
    advice = "install DJL Serving 0.33 or later and name its folder with --djl-home or DJL_SERVING_HOME"
    maven = shutil.which("mvn")
    if not maven:
        raise NeoError(f"No DJL Serving installation was found, and no Maven (mvn) to fetch one; {advice}")
    downloads.mkdir(parents=True, exist_ok=True)
    with FileLock(downloads / "lock"):
        for version in MAVEN_VERSIONS:
            home = downloads / f"djl-serving-{version}"
            if home.is_dir() or _resolve(maven, version, home):
                return _checked(home, str(home))
    raise NeoError(
        f"No DJL Serving installation was found, and Maven could not fetch ai.djl.serving:serving "
        f"({', '.join(MAVEN_VERSIONS)}); {advice}"
    )


def _resolve(maven: str, version: str, home: Path) -> bool:
    logger.info("Fetching DJL Serving %s with Maven", version)
    with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
        project = Path(scratch) / "project"
        project.mkdir()
        (project / "pom.xml").write_text(POM.format(version=version, exclusions="".join(map(EXCLUSION.format, UNUSED))))
        command = [maven, "-B", "-q", "dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=lib"]
        result = subprocess.run(command, cwd=project, capture_output=True, text=True, errors="replace")
        if result.returncode:
            logger.warning("Maven: %s", (result.stdout + result.stderr).strip().partition("\n")[0])
            return False
        project.rename(home)  # only now, so that an interrupted download is never taken for an installation
        return True
