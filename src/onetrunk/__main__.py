from onetrunk.cli import main

main()
