"""The backward passes, written once over the back ends' operations. Each is a `transforms.Rule`."""
