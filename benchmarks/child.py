"""Call one function in a fresh process: MODULE FUNCTION JSON_ARGUMENTS RESULT_FILE."""

import importlib
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    module, function, arguments, result = sys.argv[1:]
    del sys.argv[1:]  # Grain would read them as its own flags
    value = getattr(importlib.import_module(module), function)(*json.loads(arguments))
    Path(result).write_text(json.dumps(value))
