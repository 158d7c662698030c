//! What one tenant, one node and another device plugin are kept from. Beside each refusal is the
//! nearest case that is allowed.

mod editor;
mod node;
mod tenants;

pub use self::editor::an_editor_runs_jobs_but_cannot_make_or_change_a_worker;
pub use self::node::{
    a_plugins_token_writes_only_for_its_own_node, beside_nvidias_plugin_only_named_gpus_are_offered,
};
pub use self::tenants::a_job_cannot_use_another_namespaces_secret_pvc_or_cache;
