from . import main

main(prog_name="pyro-bnn")
