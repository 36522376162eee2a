from pathsum.cli import main

main()
