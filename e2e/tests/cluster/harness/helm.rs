//! Changes the values of the installed release. Settings are written as for `helm --set`.

use std::sync::{LazyLock, Mutex};

use serde_json::Value;

use super::assertions::eventually;
use super::component::Component;
use super::environment::{base_values, repository_file};
use super::fault::Fault;
use super::kubectl::Kubectl;
use super::shell;

const RELEASE: [&str; 2] = ["warmset", "--namespace=warmset-system"];

/// What the release has on top of the base values. `None` if that is unknown, because an upgrade
/// failed or an earlier run was interrupted.
static SETTINGS: LazyLock<Mutex<Option<String>>> =
    LazyLock::new(|| Mutex::new((installed_values() == base_values()).then(String::new)));

/// Gives the release the base values and these settings, unless it has them already.
pub fn install(settings: &str) {
    let installed = SETTINGS.lock().unwrap().take();
    if installed.as_deref() != Some(settings) {
        upgrade(settings);
    }
    *SETTINGS.lock().unwrap() = Some(settings.to_owned());
}

/// Adds settings for the rest of the stage, so the scenario must be the last of its track.
pub fn change_values(more: &str) {
    install(&with_installed(more));
}

/// Adds settings for a part of a scenario, and then rolls the release back.
pub fn override_values(more: &str) -> Fault {
    let before = SETTINGS.lock().unwrap().clone();
    change_values(more);
    Fault::until_dropped(move || {
        let options = ["--force-conflicts", "--wait"];
        shell::run("helm", &[&["rollback"], &RELEASE[..], &options].concat());
        await_rollouts();
        *SETTINGS.lock().unwrap() = before;
    })
}

/// Returns the objects of one of the chart's templates, and does not install them.
pub fn render_chart(template: &str, settings: &str) -> Vec<Value> {
    let (chart, only) = (
        repository_file("charts/warmset"),
        format!("templates/{template}"),
    );
    let options = [&chart, "--set", settings, "--show-only", &only];
    let yaml = shell::run("helm", &[&["template"], &RELEASE[..], &options].concat());
    let objects = yaml.split("\n---\n").map(serde_yaml::from_str);
    objects.collect::<Result<_, _>>().expect("helm prints YAML")
}

pub fn await_rollouts() {
    let plugins = "daemonset/warmset-device-plugin";
    Kubectl::system().run(&["rollout", "status", plugins, "--timeout=3m"]);
    // Helm does not wait for old operators to go, and one of them may still lead with the old values.
    let is_leaving = |pod: &Value| pod["metadata"]["deletionTimestamp"].is_string();
    let leaving = || Component::Operator.pods().iter().any(is_leaving);
    eventually("the old operators have gone", leaving, |leaving| !leaving);
}

pub fn join(settings: &str, more: &str) -> String {
    format!("{settings},{more}").trim_matches(',').to_owned()
}

fn with_installed(more: &str) -> String {
    let installed = SETTINGS.lock().unwrap().clone();
    join(&installed.expect("the last upgrade succeeded"), more)
}

fn upgrade(settings: &str) {
    let chart = repository_file("charts/warmset");
    let values = [&chart, "--values=-", "--set", settings];
    let options = ["--force-conflicts", "--wait"];
    let command = [&["upgrade"], &RELEASE[..], &values, &options].concat();
    shell::attempt("helm", &command, &base_values().to_string()).expect("the release is upgraded");
    await_rollouts();
}

fn installed_values() -> Value {
    let get = [&["get", "values", "--output=json"], &RELEASE[..]].concat();
    serde_json::from_str(&shell::run("helm", &get)).expect("helm prints JSON")
}
