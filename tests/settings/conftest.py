from tests.settings.host import host

__all__ = ["host"]
