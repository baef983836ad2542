from tests.standins.host import host

__all__ = ["host"]
