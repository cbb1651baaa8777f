"""Our changes to AppWorld and its libraries. Each keeps every result, and saves time or threads."""

from importlib.metadata import version

from forkgym import GymError
from forkgym_envs.appworld.runtime.patches import docs, encoding, reads, repeats, transport

WRITTEN_FOR = {
    "appworld": "0.1.3.post1",
    "fastapi": "0.110.3",
    "fastapi-login": "1.10.3",
    "httpx": "0.27.2",
    "pydantic": "1.10.27",
    "sqlalchemy": "1.4.54",
    "sqlmodel": "0.0.10",
    "starlette": "0.37.2",
}


def apply() -> None:
    for package, wanted in WRITTEN_FOR.items():
        if version(package) != wanted:
            raise GymError(
                f"AppWorld's side environment has {package} {version(package)}, and forkgym's "
                f"patches need {wanted}. Delete the folder `side` in the cache to rebuild it."
            )
    transport.run_endpoints_without_threads()
    transport.call_apps_without_httpx()
    reads.read_rows_without_sessions()
    reads.check_links_without_sessions()
    docs.read_docs_once()
    docs.answer_each_docs_question_once()
    encoding.encode_plain_values_directly()
    repeats.validate_each_email_once()
    repeats.describe_each_engine_once()
    repeats.find_each_guarded_module_once()
    repeats.keep_mapper_caches()
    repeats.skip_failure_traces()
