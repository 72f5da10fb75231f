from pretrain_engine.cli.app import main

main()
