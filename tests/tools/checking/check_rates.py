"""Print how often the checks err on sound and faulty kernels: `python tests/tools/checking/check_rates.py`."""

import grouped_grid
import sample_quantizers
import verdict_grid

if __name__ == "__main__":
    sound, planted = verdict_grid.measure([128, 2048, 16384], [0])
    print("Sound GEMMs", sound.status.value_counts(), sep="\n")
    smallest = planted.pivot_table("caught_from", ["output", "fault"], "depth", aggfunc="max")
    print("The smallest fault that is called wrong; 1 for one that has no size", smallest, sep="\n")
    print(verdict_grid.measure_disguised([1024, 4096], [0]))
    for name, grid in (("Grouped GEMMs", grouped_grid), ("Quantizers", sample_quantizers)):
        print(name, grid.measure([0]).groupby(["sound", "status"]).size(), sep="\n")
