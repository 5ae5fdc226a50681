// The terms of the manual's glossary that the page uses.

const TERMS = {
  plan: "All that was decided for one model on one device: precision, kernels, memory and L2 pinning.",
  program: "The steps and the memory layout for one input shape at one batch size.",
  step: "One kernel, which computes one layer or several fused ones; or a copy, or a node that runs on the CPU.",
  arena: "A block of GPU memory whose layout is planned ahead. Tensors that are never needed at the same time share its bytes.",
  "set-aside scheme": "One way to use the part of the L2 cache that is reserved for pinned data: its size, and which weights or activations stay in it.",
  sweep: "Writing twice the L2 cache's size to empty it, which stands for other work between requests.",
  row: "One item of a batch, such as one image.",
};

const termsCard = () => card("terms", "Terms", "",
  html("dl", {}, Object.entries(TERMS).map(([term, meaning]) => [html("dt", {}, term), html("dd", { class: "quiet" }, meaning)])));
