from jaxattack.cli import main

main()
