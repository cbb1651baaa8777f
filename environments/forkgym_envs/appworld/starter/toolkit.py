"""What reference solutions share. It is copied into them, and runs as an agent's code would."""

from typing import Any


def log_in(apis: Any, app: str) -> dict[str, str]:
    """Log in as the supervisor, and return the argument that proves it to the app."""
    profile = apis.supervisor.show_profile()
    accounts = apis.supervisor.show_account_passwords()
    password = next(account["password"] for account in accounts if account["account_name"] == app)
    username = profile["phone_number" if app == "phone" else "email"]
    return {"access_token": apis[app].login(username=username, password=password)["access_token"]}


def every_page(api: Any, **arguments: Any) -> list[Any]:
    """Collect all the results of a paginated API."""
    results: list[Any] = []
    while True:
        page = api(page_index=len(results) // 20, page_limit=20, **arguments)
        results += page
        if len(page) < 20:
            return results
