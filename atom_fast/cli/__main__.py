from atom_fast.cli import main

main(prog_name="atom-fast")
