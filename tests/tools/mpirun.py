"""How the tests start MPI jobs on this host: as any user, on any number of cores, and quickly."""

import os
import shutil

# None where it is not installed.
MPIRUN = shutil.which(os.environ.get("MPIRUN", "mpirun"))

ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    # Looking for network cards takes most of a short job's time.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "UCX_TLS": "self,sm",
    **os.environ,
}
