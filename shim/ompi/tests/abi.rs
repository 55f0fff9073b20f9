//! Holds the hand-made declarations against Open MPI's own headers, which Debian 12 ships.

use std::{
    ffi::c_int,
    io::Write,
    mem::offset_of,
    process::{Command, Stdio},
};

use mca_osc_rsrdma::abi::{
    self, Class, Header, MpoolComponent, MpoolModule, Narrow, Object, OscModule, Wide,
};

const HEADERS: [&str; 10] = [
    "ompi_config.h",
    "mpi.h",
    "ompi/communicator/communicator.h",
    "ompi/mca/coll/coll.h",
    "ompi/mca/pml/pml.h",
    "ompi/win/win.h",
    "ompi/mca/osc/osc.h",
    "opal/mca/mpool/mpool.h",
    "opal/mca/base/mca_base_pvar.h",
    "opal/constants.h",
];

type OscComponent = abi::OscComponent<c_int>;

/// Has the C compiler check that each expression has its value, and returns its complaints.
fn compile(claims: &[(String, i64)]) -> Result<(), String> {
    let _watchdog = osc_testkit::Watchdog::start();
    let includes = HEADERS.iter().map(|header| format!("#include \"{header}\"\n"));
    let claims =
        claims.iter().map(|(c, value)| format!("_Static_assert(({c}) == {value}, \"{c}\");\n"));
    let mut compiler = Command::new("mpicc")
        .args(["-fsyntax-only", "-xc", "/dev/stdin"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("mpicc is on PATH");
    let source: String = includes.chain(claims).collect();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| String::from_utf8_lossy(&output.stderr).into())
}

/// The claims that a struct has the size of one in C, and that some fields are where that has them.
macro_rules! layout {
    ($ours:ty = $theirs:literal { $($($field:ident).+ = $c_field:literal),* $(,)? }) => {
        [(concat!("sizeof(", $theirs, ")"), size_of::<$ours>()),
         $((concat!("offsetof(", $theirs, ", ", $c_field, ")"), offset_of!($ours, $($field).+))),*]
        .map(|(c, value)| (c.to_owned(), value as i64))
    };
}

#[test]
fn the_declarations_match_the_headers() {
    let mut claims = Vec::new();
    claims.extend(layout!(Header = "mca_base_component_t" {
        project.name = "mca_project_name",
        project.version = "mca_project_major_version",
        framework.name = "mca_type_name",
        framework.version = "mca_type_major_version",
        component.name = "mca_component_name",
        component.version = "mca_component_major_version",
        open = "mca_open_component",
        close = "mca_close_component",
        query = "mca_query_component",
        register = "mca_register_component_params",
        flags = "mca_component_flags",
    }));
    claims.extend(layout!(OscComponent = "ompi_osc_base_component_t" {
        metadata = "osc_data", init = "osc_init", query = "osc_query", select = "osc_select",
        finalize = "osc_finalize",
    }));
    claims.extend(layout!(OscModule<Narrow> = "ompi_osc_base_module_t" {}));
    claims.extend(layout!(OscModule<Wide> = "ompi_osc_base_module_t" {}));
    claims.extend(layout!(MpoolComponent = "mca_mpool_base_component_t" { query = "mpool_query" }));
    claims.extend(layout!(MpoolModule = "mca_mpool_base_module_t" {
        component = "mpool_component", base = "mpool_base", alloc = "mpool_alloc",
        realloc = "mpool_realloc", free = "mpool_free", rest = "mpool_finalize",
    }));
    claims.extend(layout!(Class = "opal_class_t" {
        destructors = "cls_destruct_array", instance_size = "cls_sizeof",
    }));
    claims.extend(layout!(Object = "opal_object_t" { references = "obj_reference_count" }));

    let calls = abi::OSC_CALLS.iter().zip((0..).step_by(size_of::<usize>()));
    claims.extend(
        calls.map(|(call, at)| (format!("offsetof(ompi_osc_base_module_t, osc_{call})"), at)),
    );
    claims.extend(abi::CONSTANTS.iter().map(|&(name, value)| (name.into(), value.into())));

    let module = "offsetof(ompi_win_t, w_osc_module)";
    claims.extend([
        (format!("sizeof(ompi_win_t) - {module}"), abi::MODULE_BEFORE_END as i64),
        (format!("{module} - offsetof(ompi_win_t, w_group)"), abi::GROUP_BEFORE_MODULE as i64),
        ("offsetof(ompi_group_t, super)".into(), 0),
        ("OPAL_ERR_NOT_AVAILABLE".into(), abi::NOT_AVAILABLE.into()),
    ]);

    let word = |of: &str, field: &str| format!("offsetof({of}, {field}) / sizeof(void *)");
    let pml = |call: &str| word("mca_pml_base_module_t", &format!("pml_{call}"));
    let after_group = |field| {
        let [field, group] =
            [field, "c_local_group"].map(|field| word("ompi_communicator_t", field));
        format!("{field} - {group}")
    };
    let messages = ["irecv_init", "irecv", "recv", "isend_init", "isend", "send"].map(pml);
    let words = messages.into_iter().zip(abi::PML_IRECV_INIT..).chain([
        (pml("add_comm"), abi::PML_ADD_COMM),
        (pml("start"), abi::PML_IRECV_INIT + abi::PML_START),
        (pml("imrecv"), abi::PML_IRECV_INIT + abi::PML_IMRECV),
        (pml("mrecv"), abi::PML_IRECV_INIT + abi::PML_IMRECV + 1),
        (word("mca_coll_base_comm_coll_t", "coll_iallgather"), 2 * abi::COLLECTIVES),
        (word("mca_coll_base_comm_coll_t", "coll_allgather_init"), 4 * abi::COLLECTIVES),
        (after_group("error_handler"), abi::AFTER_LOCAL_GROUP_4_1[0]),
        (after_group("c_coll"), abi::AFTER_LOCAL_GROUP_4_1[1]),
    ]);
    claims.extend(words.map(|(c, words)| (c, words as i64)));
    compile(&claims).unwrap_or_else(|complaints| panic!("{complaints}"));
}

#[test]
fn a_wrong_declaration_is_noticed() {
    let complaints = compile(&[("MPI_ERR_WIN".into(), 0)]).unwrap_err();
    assert!(complaints.contains("static assertion failed"), "{complaints}");
}
