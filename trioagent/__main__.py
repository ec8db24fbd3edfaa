from trioagent.cli import main

main(prog_name="trioagent")
