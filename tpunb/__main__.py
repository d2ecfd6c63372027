from tpunb.cli import main

main(prog_name="tpunb")
