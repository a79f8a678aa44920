from tpu_moe.cli import main

raise SystemExit(main())
