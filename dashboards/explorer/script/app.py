import importlib

importlib.import_module("stallwatch.dashboards.explorer.shell").show()
