//! What `cargo xtask` tells the suite about the cluster that it started.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::{env, fs};

use serde_json::Value;

use super::assertions::text;

const MODELS_VARIABLE: &str = "WARMSET_TEST_HUB_MODELS";
const VALUES_VARIABLE: &str = "WARMSET_TEST_VALUES";

pub const HOW_TO_RUN: &str = "The cluster suite needs its kind cluster. Run `cargo xtask test`, \
    or `cargo xtask up` and then `cargo xtask exec -- cargo test --workspace --test cluster`.";

/// The suite breaks nodes on purpose, so it must never run on whichever cluster kubectl would reach.
pub fn has_cluster() -> bool {
    env::var_os(MODELS_VARIABLE).is_some()
}

/// The folder whose `ORG/NAME` subfolders the test hub serves.
pub fn hub_models() -> PathBuf {
    env::var_os(MODELS_VARIABLE).expect(HOW_TO_RUN).into()
}

/// The values with which xtask installed the chart.
pub fn base_values() -> Value {
    let path = env::var_os(VALUES_VARIABLE).expect(HOW_TO_RUN);
    serde_json::from_slice(&fs::read(path).expect(HOW_TO_RUN)).expect("the values are JSON")
}

/// The test hub's address, which is on the nodes' gateway.
pub fn hub_address() -> SocketAddr {
    let address = text(&base_values()["hub"]["endpoint"]).replace("http://", "");
    address.parse().expect("the hub has an address and a port")
}

/// A file of this repository.
pub fn repository_file(path: &str) -> String {
    format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))
}
