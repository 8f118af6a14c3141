from h5store.cli import main

main()
