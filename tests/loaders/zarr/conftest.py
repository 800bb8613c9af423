from tests.loaders.files.conftest import no_pauses, offline_clients

__all__ = ["no_pauses", "offline_clients"]
