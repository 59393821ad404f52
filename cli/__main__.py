from growkit.cli.main import main

main()
