//! A namespace for one benchmark, with the tiny model on the hub as `hf://NAMESPACE/tiny`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use warmset_test_models::SeededLlama;

use crate::api;

pub struct Tenant {
    pub namespace: String,
    namespaces: Api<Namespace>,
    models: PathBuf,
}

impl Tenant {
    pub async fn create(client: &Client, hub_models: &Path) -> Result<Self> {
        let namespaces = Api::<Namespace>::all(client.clone());
        let manifest = json!({"metadata": {"generateName": "bench-"}});
        let namespace = api::create(&namespaces, manifest).await?.name_any();
        let tenant = Self {
            models: hub_models.join(&namespace),
            namespace,
            namespaces,
        };
        fs::create_dir_all(tenant.model())?;
        SeededLlama::tiny().write(&tenant.model())?;
        Ok(tenant)
    }

    /// The model's folder.
    pub fn model(&self) -> PathBuf {
        self.models.join("tiny")
    }

    pub async fn remove(self) -> Result<()> {
        api::delete(&self.namespaces, &self.namespace).await?;
        Ok(fs::remove_dir_all(self.models)?)
    }
}
