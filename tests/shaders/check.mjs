// Checks that the shaders in a folder are standard WGSL, and that they translate for Metal and Direct3D.
// It needs no GPU. Usage: node check.mjs FOLDER [FAULTS_TO_SHOW]
import { readdirSync, readFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { fork } from "node:child_process";
import { once } from "node:events";

const MIN_SUBGROUP_SIZE = 4; // the least that the standard allows
const MAX_SHOWN = Number(process.argv[3] ?? 10);

// The source as a browser needs it. wgpu has subgroups without their `enable` line, and refuses that line.
function forBrowser(source) {
  const enabled = /\bsubgroup[A-Z]\w*\(/.test(source) ? `enable subgroups; ${source}` : source;
  if (!source.includes("alias integer = i64;")) return enabled;
  // 64-bit integers are an extension of wgpu. naga checks them, and Dawn checks the rest of such a shader.
  return enabled.replace("alias integer = i64;", "alias integer = i32;").replace(/literal\(-?\d{10,}/g, "literal(1");
}

// Dawn's null backend has 16 KiB of workgroup memory. A product has a second stage only on adapters with twice that.
function withOneStage(source) {
  if (!source.includes("let stage = start")) return source;
  return source.replace("tiles: array<vec4f, 2048>", "tiles: array<vec4f, 1024>");
}

// Dawn's null backend validates as Chrome does. The limits are WebGPU's baseline, apart from the count of buffers.
async function openDawn() {
  const { create } = await import("webgpu");
  const gpu = create(["backend=null"]);
  const adapter = await gpu.requestAdapter();
  const { maxStorageBuffersPerShaderStage } = adapter.limits;
  const device = await adapter.requestDevice({
    requiredFeatures: ["shader-f16", "subgroups"],
    requiredLimits: { maxStorageBuffersPerShaderStage },
  });
  return { gpu, device, maxBuffers: maxStorageBuffersPerShaderStage }; // Dawn stops if `gpu` is collected
}

async function dawnFault({ device, maxBuffers }, source) {
  device.pushErrorScope("validation");
  const module = device.createShaderModule({ code: forBrowser(withOneStage(source)) });
  if (source.split("@binding").length - 1 <= maxBuffers) {
    device.createComputePipeline({ layout: "auto", compute: { module } });
  }
  return (await device.popErrorScope())?.message;
}

function nagaFault(naga, source) {
  let module;
  let info;
  try {
    module = naga.parseWgsl(source);
    info = naga.validate(module);
    naga.writeMsl(module, info, { langVersion: [2, 4] });
    naga.writeHlsl(module, info, { shaderModel: "6_2" });
  } catch (error) {
    return error.formatted ?? String(error);
  } finally {
    info?.free();
    module?.free();
  }
}

// The only subgroup call that works at every size is a swap within the smallest.
function subgroupFault(source) {
  for (const [call] of source.replace(/\/\/.*/g, "").matchAll(/\bsubgroup\w+[^;]*/g)) {
    const swap = /^subgroupShuffleXor\(.*, (\d+)u\)$/.exec(call);
    if (!swap || Number(swap[1]) >= MIN_SUBGROUP_SIZE) return `${call} assumes a subgroup size`;
  }
}

async function checkAll(paths) {
  const dawn = await openDawn();
  const naga = await import("naga-wasm");
  const faults = [];
  for (const path of paths) {
    const source = readFileSync(path, "utf8");
    const fault = (await dawnFault(dawn, source)) ?? nagaFault(naga, source) ?? subgroupFault(source);
    if (fault) faults.push(`${path}\n${fault}\n`);
  }
  return faults;
}

async function checkInChild(paths) {
  const child = fork(new URL(import.meta.url));
  child.on("exit", (status) => status === 0 || process.exit(1));
  child.send(paths);
  const [faults] = await once(child, "message");
  return faults;
}

if (process.send) {
  const [paths] = await once(process, "message");
  process.send(await checkAll(paths), () => process.exit(0));
} else {
  const folder = process.argv[2];
  const paths = readdirSync(folder).map((name) => join(folder, name));
  const count = Math.min(availableParallelism(), 8);
  const shares = Array.from({ length: count }, (_, share) => paths.filter((_, index) => index % count === share));
  const faults = (await Promise.all(shares.map(checkInChild))).flat();
  for (const fault of faults.slice(0, MAX_SHOWN)) console.log(fault);
  console.log(`shaders: ${paths.length - faults.length} passed, ${faults.length} failed`);
  process.exitCode = faults.length || !paths.length ? 1 : 0;
}
