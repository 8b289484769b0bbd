from umbel.cli import main

raise SystemExit(main())
