"""A stand-in for the `ros2 launch` verb, which is not on PyPI. The launch libraries under it are the real ones."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ros2cli.command import CommandExtension


class LaunchCommand(CommandExtension):
    """Run a launch file."""

    def add_arguments(self, parser: ArgumentParser, cli_name: str) -> None:
        parser.add_argument("-s", "--show-args", action="store_true", help="list the file's arguments and exit")
        parser.add_argument("words", nargs="+", metavar="[PACKAGE] FILE [name:=value]")

    def main(self, *, parser: ArgumentParser, args: Namespace) -> int | str:
        from ament_index_python import PackageNotFoundError, get_package_share_directory
        from launch.launch_description_sources import AnyLaunchDescriptionSource

        import launch

        package_or_path, *arguments = args.words
        path = Path(package_or_path)
        if not path.is_file():
            try:
                file_name = arguments.pop(0)
                path = next(Path(get_package_share_directory(package_or_path)).glob(f"*/{file_name}"))
            except (IndexError, PackageNotFoundError, StopIteration, ValueError):
                return f"no such launch file: {' '.join(args.words[:2])}"
        for argument in arguments:
            if not re.fullmatch(".+:=.+", argument, re.DOTALL):
                return f"launch argument {argument!r} is malformed; expected name:=value"
        source = AnyLaunchDescriptionSource(str(path))
        if args.show_args:
            for declaration in source.get_launch_description(launch.LaunchContext()).get_launch_arguments():
                default = "".join(part.describe() for part in declaration.default_value or ())
                print(f"{declaration.name}: {declaration.description}" + (f" (default: {default})" if default else ""))
            return 0
        service = launch.LaunchService(argv=arguments)
        pairs = [tuple(argument.split(":=", 1)) for argument in arguments]
        service.include_launch_description(
            launch.LaunchDescription([launch.actions.IncludeLaunchDescription(source, launch_arguments=pairs)])
        )
        return service.run()
