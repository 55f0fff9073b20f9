//! Code in each language calls a stand-in for MPI, which takes its site.

use std::{
    cell::Cell,
    env,
    ffi::{CString, c_char, c_int},
    fs,
    process::Command,
};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use rsrdma_source::{Location, Namer, Site, Stack};
use tempfile::TempDir;

thread_local!(static TAKEN: Cell<(Site, Stack)> = Cell::default());

/// Its name makes it a wrapper, as a tool's would be.
#[unsafe(no_mangle)]
extern "C" fn MPI_Stand_in() {
    TAKEN.set((Site::capture(), Stack::capture(24)));
}

fn compile(compiler: &str, flags: &[&str], file: &str, text: &str) -> (TempDir, Library) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(file), text).unwrap();
    let mut command = Command::new(compiler);
    command.current_dir(&folder).args(flags).args(["-shared", "-fPIC", "-o", "user.so", file]);
    assert!(command.status().unwrap().success());
    // SAFETY: it has no constructors.
    let library = unsafe { Library::new(folder.path().join("user.so")) }.unwrap();
    (folder, library)
}

/// Calls the library's `run`. The library stays loaded, so that no other gets its addresses.
fn run((folder, library): (TempDir, Library)) -> (TempDir, Site, Vec<String>) {
    // SAFETY: each source below declares it so.
    unsafe { library.get::<extern "C" fn(extern "C" fn())>(b"run") }.unwrap()(MPI_Stand_in);
    library.into_raw();
    let (site, stack) = TAKEN.take();
    (folder, site, stack.names().iter().map(ToString::to_string).collect())
}

const C: &str = "static inline void RSRDMA_Wrap(void (*mpi)(void)) { mpi(); }
volatile int after;
void run(void (*mpi)(void)) {
    RSRDMA_Wrap(mpi);
    after = 1;
}
int load(int *from) { return *from; }";

#[test]
fn c_has_its_line_past_a_wrapper_whether_or_not_that_is_inlined() {
    for level in ["-O0", "-O2"] {
        let (_folder, site, stack) = run(compile("cc", &["-g", level], "user.c", C));
        assert_eq!(site.name().to_string(), "run (user.c:4)", "{level}");
        assert_eq!(stack[0], "run (user.c:4)", "{level}");
    }
}

/// GCC finds the caller of `realigned` by an expression, and that of `variable` from `rbp`.
#[test]
fn unusual_frames_are_passed_with_none_lost_or_repeated() {
    let text = "typedef void Mpi(void); volatile int size = 5; void *volatile kept;
        static void plain(Mpi *mpi) { mpi(); kept = 0; }
        static void variable(Mpi *mpi) { kept = __builtin_alloca(size); plain(mpi); kept = 0; }
        static void realigned(Mpi *mpi) { _Alignas(64) char a[64], b[size]; kept = a; kept = b; variable(mpi); kept = 0; }
        void run(Mpi *mpi) { realigned(mpi); kept = 0; }";
    let (_folder, _, stack) = run(compile("cc", &["-g", "-O1", "-fno-inline"], "user.c", text));
    let names =
        ["plain (user.c:2)", "variable (user.c:3)", "realigned (user.c:4)", "run (user.c:5)"];
    assert_eq!(stack[..4], names);
}

#[test]
fn without_debug_information_or_the_same_file_there_is_an_offset() {
    let (folder, site, _) = run(compile("cc", &[], "user.c", C));
    let Location::Call(binary, offset) = site.locate() else { panic!("{site:?}") };
    assert_eq!(site.name().to_string(), format!("run (user.so+{offset:#x})"));

    fs::remove_file(folder.path().join("user.so")).unwrap();
    let mut namer = Namer::default();
    assert_eq!(namer.name(&site.locate()).to_string(), format!("user.so+{offset:#x}"));
    assert_eq!(Vec::from_iter(namer.unusable()), [binary.path]);
}

#[test]
fn an_instruction_is_named_by_its_own_address() {
    let (_folder, library) = compile("cc", &["-g", "-O2"], "user.c", C);
    // SAFETY: it is not called.
    let load = unsafe { library.get::<extern "C" fn()>(b"load") }.unwrap().as_raw_ptr();
    library.into_raw();
    assert_eq!(Site::at(load.addr()).name().to_string(), "load (user.c:7)");
    assert_eq!(Site::at(8).name().to_string(), "an unknown place");
}

#[test]
fn cpp_is_demangled_and_its_standard_library_is_skipped() {
    let text = "#include <functional>
        namespace grid { template <class T> void send(std::function<void()> mpi, T) {
            mpi();
        } }
        extern \"C\" void run(void (*mpi)()) { grid::send(mpi, 1.0); }";
    let (_folder, site, stack) = run(compile("c++", &["-g"], "user.cc", text));
    assert_eq!(site.name().to_string(), "grid::send<double> (user.cc:3)");
    assert_eq!(stack[..2], ["grid::send<double> (user.cc:3)", "run (user.cc:5)"]);
}

#[test]
fn fortran_is_demangled() {
    let text = "module halo
        contains
        subroutine exchange(mpi)
            call mpi()
        end subroutine
        end module
        subroutine step(mpi)
            use halo
            external mpi
            call exchange(mpi)
        end subroutine
        subroutine run(mpi) bind(c)
            interface; subroutine mpi() bind(c); end subroutine; end interface
            call step(mpi)
        end subroutine";
    let (_folder, _, stack) = run(compile("gfortran", &["-g"], "user.f90", text));
    assert_eq!(stack[..2], ["halo::exchange (user.f90:4)", "step (user.f90:10)"]);
}

const PYTHON: &str = "import ctypes, threading
mpi = ctypes.CFUNCTYPE(None)(address)
def churn():
    while not done: eval('[str(n) for n in range(9)]')
class Halo:
    def __init__(self):
        mpi()
def größe():
    for _ in map(lambda _: Halo(), range(50)): pass
done = False
other = threading.Thread(target=churn)
other.start()
größe()
done = True
other.join()
";

/// `ctypes` releases the interpreter's lock, and another thread takes it. `RSRDMA_TEST_PYTHON` names another version.
#[test]
fn python_has_its_lines_while_another_thread_has_the_lock() {
    let python = env::var("RSRDMA_TEST_PYTHON").unwrap_or("/usr/bin/python3".into());
    let ask = "import sys, sysconfig as s; v = s.get_config_var; \
               print(f\"{v('LIBDIR')}/libpython{v('LDVERSION')}.so.1.0\", end='')";
    let path = String::from_utf8(Command::new(python).args(["-c", ask]).output().unwrap().stdout);
    let address = (MPI_Stand_in as *const ()).addr();
    let script = format!("address = {address}; exec(compile({PYTHON:?}, '/home/é.py', 'exec'))");
    // SAFETY: these are the functions' declarations, and no other test runs Python.
    unsafe {
        let library = Library::open(Some(path.unwrap()), RTLD_NOW | RTLD_GLOBAL).unwrap();
        library.get::<extern "C" fn(c_int)>(b"Py_InitializeEx").unwrap()(0);
        let run = library.get::<extern "C" fn(*const c_char) -> c_int>(b"PyRun_SimpleString");
        assert_eq!(run.unwrap()(CString::new(script).unwrap().as_ptr()), 0);
        library.into_raw();
    }
    let (site, stack) = TAKEN.take();
    assert_eq!(site.name().line, Some(("/home/é.py".into(), 7)));
    assert_eq!(
        Vec::from_iter(stack.names().iter().take(4).map(ToString::to_string)),
        ["__init__ (é.py:7)", "<lambda> (é.py:9)", "größe (é.py:9)", "<module> (é.py:13)"]
    );
}
