# Runs on a GKE cluster that xpk made. Kubernetes does the supervising there.

submit_workload() {
  # A node that has seen a tag does not pull it again, and would start the run that it held then.
  image+=:$name-$owner
  [[ ! ${HF_TOKEN:+set} ]] || say "HF_TOKEN stays here, since xpk would show it. A gated model needs a folder."
  cp "$extras/job-0" "$extras/job"
  perform docker build --platform=linux/amd64 --file="$launch/Dockerfile" --tag="$image" "$stage/code" ||
    fail "Could not build $image."
  perform docker push "$image" || fail "Could not push $image. See \`gcloud auth configure-docker\`."
  # xpk pastes the command into YAML and a subshell, so the bindings are in the image, and exec lets SIGTERM through.
  # It restarts after a signal by itself. A host that loses its peers may also leave with 1, but never with 2.
  perform xpk workload create --workload="$name" --cluster="$cluster" --zone="$zone" --project="$project" \
    --tpu-type="$accelerator" --num-slices="$slices" --docker-image="$image" \
    --max-restarts=20 --restart-on-exit-codes=1 --command="exec bash $WORKER_HOME/worker.sh container" "${more[@]}"
}
