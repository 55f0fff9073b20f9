! As lines.c, through the bindings of mpi_f08.
module halo
  use mpi_f08
  implicit none
contains
  subroutine exchange(first, second, rank)
    type(MPI_Win), intent(in) :: first, second
    integer, intent(in) :: rank
    integer :: one(1) = 1, code
    double precision :: began
    call MPI_Win_fence(0, first)
    call MPI_Put(one, 1, MPI_INTEGER, 0, 99_MPI_ADDRESS_KIND, 1, MPI_INTEGER, first, code) ! fails
    if (code == MPI_SUCCESS) error stop "the put is out of range"
    call MPI_Win_fence(0, first)
    began = MPI_Wtime()
    do while (MPI_Wtime() < began + 1.5 * rank)
    end do
    call MPI_Win_fence(0, second, code) ! stalls
    if (code /= MPI_SUCCESS) error stop "the fence failed"
  end subroutine
end module

program lines
  use, intrinsic :: iso_c_binding, only: c_ptr
  use halo
  implicit none
  type(MPI_Win) :: first, second
  type(c_ptr) :: base
  integer :: rank
  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Win_allocate(8_MPI_ADDRESS_KIND, 8, MPI_INFO_NULL, MPI_COMM_WORLD, base, first) ! first
  call MPI_Win_allocate(8_MPI_ADDRESS_KIND, 8, MPI_INFO_NULL, MPI_COMM_WORLD, base, second) ! second
  call MPI_Win_set_errhandler(first, MPI_ERRORS_RETURN)
  call exchange(first, second, rank)
  call MPI_Win_free(first)
  call MPI_Win_free(second)
  call MPI_Finalize()
end program
