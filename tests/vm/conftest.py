def pytest_configure(config):
    config.addinivalue_line(
        "markers", "long: boots more guests than CI has time for; run by --long or --tier vm"
    )


def pytest_collection_modifyitems(config, items):
    if "vm" not in (config.getoption("--tier") or ()) and not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
