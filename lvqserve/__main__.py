from lvqserve.cli import main

main()
