from h5pack.cli import main

main()
