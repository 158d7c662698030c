//! kubelet's device plugin API, generated from `proto/deviceplugin.proto`.
#![expect(clippy::pedantic, reason = "generated code")]

tonic::include_proto!("v1beta1");
