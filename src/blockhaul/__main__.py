from blockhaul.cli.main import run

run()
