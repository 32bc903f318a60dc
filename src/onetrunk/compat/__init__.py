"""For code that was written for trlX or RL4LMs."""

from onetrunk.core.versions import require_supported_versions

require_supported_versions()
