from macs_deploy.cli import main

main()
