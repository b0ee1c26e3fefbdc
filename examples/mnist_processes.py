"""Run mnist_mesh.py in several CPU processes on this machine, as it would run on several hosts."""

import functools

import mnist_data
import mnist_mesh
from mnist import Parser, count
from processes import launch


def main() -> None:
    parser = Parser(description=__doc__)
    mnist_mesh.add_arguments(parser, cpu_devices=1)
    parser.add_argument("--processes", type=count, default=2)
    args = parser.parse_args()
    mnist_data.from_arguments(args)  # Any download, or complaint about the data, happens once.
    launch(functools.partial(mnist_mesh.train, args), args.processes, args.cpu_devices)


if __name__ == "__main__":
    main()
