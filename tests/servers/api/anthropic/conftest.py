from tests.servers.api.openai.conftest import api, module_api

__all__ = ["api", "module_api"]
