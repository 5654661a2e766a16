//! Kubernetes objects in; bindings, evictions and status out.
