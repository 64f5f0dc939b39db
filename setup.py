"""Ships configs and tools under ``mmplda/.mim``, where OpenMMLab packages keep them."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithConfigs(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # an editable install reads the checkout's directories
            return
        mim = Path(self.build_lib, "mmplda", ".mim")
        shutil.rmtree(mim, ignore_errors=True)
        for name in ("configs", "tools"):
            shutil.copytree(name, mim / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy("model-index.yml", mim)


setup(cmdclass={"build_py": BuildWithConfigs})
