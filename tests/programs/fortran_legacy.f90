! A window, its attributes and requests, through mpif.h and through the module mpi.
subroutine with_the_header()
  implicit none
  include "mpif.h"
  include "fortran_legacy_body.h"
end subroutine

subroutine with_the_module()
  use mpi
  implicit none
  include "fortran_legacy_body.h"
end subroutine

program fortran_legacy
  use mpi
  implicit none
  integer :: error

  call MPI_Init(error)
  call with_the_header()
  call with_the_module()
  call MPI_Finalize(error)
end program
