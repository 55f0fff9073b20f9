! What RSRDMA_Win_path does in C, for a Fortran program to include among its procedures.
subroutine check_served(win)
  use, intrinsic :: iso_c_binding
  integer, intent(in) :: win
  integer(c_int), parameter :: lazy_if_loaded = 5
  interface
    type(c_ptr) function dlopen(name, flags) bind(c)
      import
      character(kind=c_char) :: name(*)
      integer(c_int), value :: flags
    end function
    type(c_funptr) function dlsym(library, name) bind(c)
      import
      type(c_ptr), value :: library
      character(kind=c_char) :: name(*)
    end function
  end interface
  abstract interface
    type(c_ptr) function path_to(win, peer) bind(c)
      import
      integer(c_intptr_t), value :: win
      integer(c_int), value :: peer
    end function
    integer(c_intptr_t) function conversion(win) bind(c)
      import
      integer(c_int), value :: win
    end function
  end interface
  procedure(path_to), pointer :: path
  procedure(conversion), pointer :: convert
  type(c_ptr) :: library
  type(c_funptr) :: f2c
  integer(c_intptr_t) :: handle

  library = dlopen("librsrdma.so" // c_null_char, lazy_if_loaded)
  if (.not. c_associated(library)) library = dlopen("mca_osc_rsrdma.so" // c_null_char, lazy_if_loaded)
  if (.not. c_associated(library)) error stop "rsrdma is not loaded"
  ! MPICH's handles need no conversion, and it has no function for that.
  handle = win
  f2c = dlsym(c_null_ptr, "MPI_Win_f2c" // c_null_char)
  if (c_associated(f2c)) then
    call c_f_procpointer(f2c, convert)
    handle = convert(win)
  end if
  call c_f_procpointer(dlsym(library, "rsrdma_win_path" // c_null_char), path)
  if (.not. c_associated(path(handle, 0))) error stop "rsrdma does not serve this window"
end subroutine
