//! The pods of Warmset's three programs.

use serde_json::Value;

use super::assertions::{eventually, text};
use super::fault::Fault;
use super::kubectl::Kubectl;

const OPERATOR: &str = "deployment/warmset-operator";

#[derive(Clone, Copy)]
pub enum Component {
    Operator,
    Plugin,
    Worker,
}

impl Component {
    pub fn selector(self) -> &'static str {
        match self {
            Self::Operator => "--selector=app.kubernetes.io/component=operator",
            Self::Plugin => "--selector=app.kubernetes.io/component=device-plugin",
            Self::Worker => "--selector=app.kubernetes.io/component=worker",
        }
    }

    /// Its pods in the chart's namespace.
    pub fn pods(self) -> Vec<Value> {
        Kubectl::system().list(&["pods", self.selector()])
    }

    /// One series, as in `name{label="value"}`, summed over the operator's replicas.
    pub fn scrape_operators(series: &str) -> f64 {
        let (system, pods) = (Kubectl::system(), Self::Operator.pods());
        let serving = (pods.iter()).filter(|pod| {
            pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null()
        });
        let values = serving.filter_map(|pod| {
            let path = format!(
                "--raw=/api/v1/namespaces/{}/pods/{}:{}/proxy/metrics",
                system.namespace,
                text(&pod["metadata"]["name"]),
                pod["spec"]["containers"][0]["ports"][0]["containerPort"],
            );
            let page = system.run(&["get", &path]);
            let value = page.lines().find_map(|line| line.strip_prefix(series))?;
            Some(value.trim().parse::<f64>().unwrap())
        });
        values.sum()
    }

    pub fn stop_operator() -> Fault {
        let scale = |replicas: u32| {
            let patch = format!(r#"--patch={{"spec": {{"replicas": {replicas}}}}}"#);
            Kubectl::system().run(&["patch", OPERATOR, "--type=merge", &patch]);
        };
        scale(0);
        let stopped = Fault::until_dropped(move || {
            scale(2);
            Kubectl::system().run(&["rollout", "status", OPERATOR, "--timeout=3m"]);
        });
        let pods = || Self::Operator.pods().len();
        eventually("the operator has no pod", pods, |&pods| pods == 0);
        stopped
    }
}
