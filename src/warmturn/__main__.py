from warmturn.cli import main

main()
