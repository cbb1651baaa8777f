"""Patches AppWorld and its libraries to save time or threads, without changing any result."""

from importlib.metadata import version

from forkgym import GymError
from forkgym_envs.appworld.simulator.patches import (
    api_docs_cache,
    failure_traces,
    fast_database_reads,
    fast_database_writes,
    fast_json_encoding,
    fast_record_fields,
    fast_searches,
    memoize_repeated_work,
    shared_process,
)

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
    """Apply every patch, after checking that the libraries have the expected versions."""
    for package, wanted in WRITTEN_FOR.items():
        if version(package) != wanted:
            raise GymError(
                f"AppWorld's virtual environment has {package} {version(package)}, but the "
                f"patches need {wanted}. Delete the folder `side` in the cache to rebuild it."
            )
    shared_process.run_endpoints_without_threads()
    fast_record_fields.compute_fields_once()  # The next two copy the globals that this changes.
    fast_database_reads.read_rows_without_sessions()
    fast_database_reads.check_links_without_sessions()
    api_docs_cache.read_docs_once()
    fast_database_writes.save_rows_without_sessions()
    fast_database_writes.save_search_text_without_connections()
    fast_record_fields.copy_plain_fields_directly()
    fast_record_fields.choose_shown_fields_once()
    fast_record_fields.set_home_paths_directly()
    fast_record_fields.check_form_names_directly()
    fast_searches.rank_ids_before_building_records()
    fast_json_encoding.encode_results_in_one_pass()
    memoize_repeated_work.parse_each_date_once()
    memoize_repeated_work.inspect_each_parameter_once()
    memoize_repeated_work.validate_each_email_once()
    memoize_repeated_work.describe_each_engine_once()
    memoize_repeated_work.keep_mapper_caches()
    failure_traces.skip_failure_traces()
