// Reads all.yaml in the given folder. Validates its custom resources, and checks what a schema cannot.
// Writes the built-in kinds to built-in.yaml for kubernetes-validate, and all manifests to manifests.json.
import assert from "node:assert/strict";
import fs from "node:fs";
import { ScaledObject, TriggerAuthentication } from "@kubernetes-models/keda/keda.sh/v1alpha1";
import { PodMonitor } from "@kubernetes-models/prometheus-operator/monitoring.coreos.com/v1";
import yaml from "yaml";

const custom = { ScaledObject, TriggerAuthentication, PodMonitor };

process.chdir(process.argv[2]);
const all = yaml.parseAllDocuments(fs.readFileSync("all.yaml", "utf8")).map((document) => document.toJS());
const named = (kind, name) => all.some((other) => other.kind === kind && other.metadata.name === name);

for (const resource of all) {
  const { kind, metadata, spec } = resource;
  if (kind in custom) new custom[kind](resource).validate();
  if (kind === "ScaledObject") assert(named("Deployment", spec.scaleTargetRef.name), `${metadata.name} scales nothing`);

  // kustomize reports no error for a patch that matches nothing, so check that the patches were applied.
  if (kind === "Deployment" || kind === "Job") {
    const { containers, securityContext, volumes } = spec.template.spec;
    assert.equal(containers.length, 1, `${metadata.name} has a container of another name`);
    assert(securityContext?.runAsNonRoot, `${metadata.name} is not confined`);
    assert(named("ConfigMap", volumes[0].configMap.name), `${metadata.name} has no configuration`);
    assert.equal("readinessProbe" in containers[0], kind === "Deployment", `${metadata.name} has the wrong probes`);
  }
}

const builtIn = all.filter(({ kind }) => !(kind in custom));
fs.writeFileSync("built-in.yaml", builtIn.map((resource) => yaml.stringify(resource)).join("---\n"));
fs.writeFileSync("manifests.json", JSON.stringify(all));
console.log(`${builtIn.length} built-in resources, ${all.length - builtIn.length} custom`);
