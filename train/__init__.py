"""Training. The commands are the whole public interface."""

import pkgutil

# A user's own folder of this name, with no `__init__.py`, stays importable.
__path__ = pkgutil.extend_path(__path__, __name__)
