from jaxopt_ima.cli import main

main()
