// Does on this device's GPU what worker/tab/gpu.py asks for. It knows buffers and dispatches, and nothing of models.
// A region is [buffer, size, offset].

const UNIFORM_BYTES = 256;
const MOST_BINDING_BYTES = 2 ** 30;
const ERRORS = ["validation", "out-of-memory", "internal"];

export class NoGpuError extends Error {}

/** Returns an adapter, or says why there is none. */
export async function findGpu() {
  if (!isSecureContext) {
    throw new NoGpuError("browsers offer WebGPU only over HTTPS or on localhost: start the coordinator without `--no-https`");
  }
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (adapter) return adapter;
  throw new NoGpuError(
    `this browser has no WebGPU${navigator.gpu ? " for this device" : ""}, so it cannot lend a GPU. ` +
      "Try a recent Chrome, Edge, Safari or Firefox, or run `layerline worker` here.",
  );
}

export function nameOf({ info }) {
  return info.description || [info.vendor, info.architecture].filter(Boolean).join(" ") || "GPU";
}

export class Replayer {
  #device;
  #store;
  #things = new Map(); // buffers, shaders and recordings, by number
  #readback = null;
  heldBytes = 0;
  fetchedBytes = 0;
  recalledBytes = 0;

  static async open(store) {
    const adapter = await findGpu();
    const { limits, info, features } = adapter;
    const binding = Math.min(MOST_BINDING_BYTES, limits.maxStorageBufferBindingSize, limits.maxBufferSize);
    const replayer = new Replayer();
    replayer.#store = store;
    replayer.#device = await adapter.requestDevice({
      requiredFeatures: ["shader-f16", "subgroups"].filter((name) => features.has(name)),
      requiredLimits: { maxStorageBufferBindingSize: binding, maxBufferSize: binding },
    });
    replayer.lost = replayer.#device.lost;
    replayer.offer = {
      gpu: nameOf(adapter),
      binding_bytes: binding,
      subgroups: features.has("subgroups"),
      f16: features.has("shader-f16"),
      // Apple's GPUs only emulate it.
      packed_dot: navigator.gpu.wgslLanguageFeatures.has("packed_4x8_integer_dot_product") && info.vendor !== "apple",
      is_software: Boolean(info.isFallbackAdapter),
    };
    return replayer;
  }

  /** Returns the answer. WebGPU reports errors on the side, and none may pass for a result. */
  async obey(request, bytes) {
    for (const kind of ERRORS) this.#device.pushErrorScope(kind);
    const outcome = await this.#carryOut(request, bytes).catch((error) => ({ problem: error.message || error.name }));
    const errors = await Promise.all(ERRORS.map(() => this.#device.popErrorScope().catch((error) => error)));
    const error = errors.find(Boolean);
    return error ? { problem: error.message.slice(0, 1000) || "an error" } : outcome;
  }

  free(numbers) {
    for (const number of numbers) {
      const thing = this.#things.get(number);
      this.#things.delete(number);
      this.heldBytes -= thing?.size ?? 0;
      (thing?.uniform ?? thing)?.destroy();
    }
  }

  close() {
    this.#device.destroy();
  }

  async #carryOut(request, bytes) {
    switch (request.kind) {
      case "allocate":
        return this.#allocate(request);
      case "recall":
        return this.#recall(request);
      case "load":
        this.fetchedBytes += bytes.length;
        if (request.target) this.#fill(request.target, bytes); // without one, they are only stored
        return { is_stored: await this.#store.keep(request.digest, bytes) };
      case "compile":
        return this.#compile(request, new TextDecoder().decode(bytes));
      case "record":
        return this.#record(request, bytes);
      case "run":
        return { bytes: await this.#run(request, bytes) };
    }
    throw new Error("the page is older than the coordinator");
  }

  #allocate({ number, size }) {
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    this.#things.set(number, this.#device.createBuffer({ size, usage }));
    this.heldBytes += size;
  }

  async #recall({ target, digest }) {
    const bytes = await this.#store.recall(digest);
    if (!bytes) return;
    if (target) {
      this.recalledBytes += bytes.length;
      this.#fill(target, bytes);
    }
    return { is_stored: true };
  }

  /** The bytes are repeated until the region is full. */
  #fill([buffer, size, offset], bytes) {
    for (let at = 0; at < size; at += bytes.length) this.#device.queue.writeBuffer(this.#things.get(buffer), offset + at, bytes);
    this.#device.queue.submit([]); // or their staging memory would pile up
  }

  async #compile({ number, bindings }, code) {
    const device = this.#device;
    const entries = bindings.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }));
    const layout = device.createBindGroupLayout({ entries });
    const pipeline = await device.createComputePipelineAsync({
      layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
      compute: { module: device.createShaderModule({ code }) },
    });
    this.#things.set(number, { layout, pipeline });
  }

  #record({ number, dispatches }, uniforms) {
    const device = this.#device;
    const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST;
    const uniform = device.createBuffer({ size: uniforms.length || UNIFORM_BYTES, usage });
    device.queue.writeBuffer(uniform, 0, uniforms);
    const calls = dispatches.map(([shader, grid, buffers], index) => {
      const { layout, pipeline } = this.#things.get(shader);
      const own = { buffer: uniform, offset: index * UNIFORM_BYTES, size: UNIFORM_BYTES };
      const resources = [own, ...buffers.map((buffer) => ({ buffer: this.#things.get(buffer) }))];
      const entries = resources.map((resource, binding) => ({ binding, resource }));
      return { pipeline, grid, group: device.createBindGroup({ layout, entries }) };
    });
    this.#things.set(number, { uniform, calls });
  }

  async #run({ writes, copies, recording, result }, bytes) {
    const device = this.#device;
    const encoder = device.createCommandEncoder();
    let start = 0;
    for (const [buffer, size, offset] of writes) {
      device.queue.writeBuffer(this.#things.get(buffer), offset, bytes, start, size);
      start += size;
    }
    for (const [[source, size, from], [target, , to]] of copies) {
      encoder.copyBufferToBuffer(this.#things.get(source), from, this.#things.get(target), to, size);
    }
    const pass = encoder.beginComputePass();
    for (const { pipeline, group, grid } of this.#things.get(recording)?.calls ?? []) {
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, group);
      pass.dispatchWorkgroups(...grid);
    }
    pass.end();

    const [buffer, size, offset] = result;
    const copied = Math.max(4, size); // mapping waits only for a submit that uses the buffer
    if (!(this.#readback?.size >= copied)) {
      this.#readback?.destroy();
      this.#readback = device.createBuffer({ size: copied, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
    }
    encoder.copyBufferToBuffer(this.#things.get(buffer), offset, this.#readback, 0, copied);
    device.queue.submit([encoder.finish()]);
    await this.#readback.mapAsync(GPUMapMode.READ, 0, copied);
    const answer = new Uint8Array(this.#readback.getMappedRange(0, copied).slice(0, size));
    this.#readback.unmap();
    return answer;
  }
}
