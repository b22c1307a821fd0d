from vpcca.cli import main

raise SystemExit(main())
