#%Module1.0
module-whatis "rsrdma {version}: MPI one-sided communication. Run: mpiexec rsrdma exec ./app"

set prefix {{{prefix}}}
prepend-path PATH "$prefix/bin"
prepend-path CPATH "$prefix/include"

# Under its long name the path does not reach PMIx, which would warn about components that are not its own.
prepend-path OMPI_MCA_opal_mca_base_component_path "$prefix/lib/openmpi"
append-path OMPI_MCA_opal_mca_base_component_path SYSTEM_DEFAULT USER_DEFAULT
