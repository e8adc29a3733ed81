local torch, nn = require("torch"), require("nn")
local gpu, problem = pcall(require, "cunn")
if not gpu then
  print("Torch7 cannot use a GPU: " .. tostring(problem):match("[^\n]*"))
end
local has_cudnn, cudnn = false, nil
if gpu then
  has_cudnn, cudnn = pcall(require, "cudnn")
end

local model = nn.Sequential()
model:add((has_cudnn and cudnn or nn).SpatialConvolution(3, 16, 3, 3))
model:add(nn.View(16 * 30 * 30))
model:add(nn.Linear(16 * 30 * 30, 10))
local input = torch.ones(8, 3, 32, 32)
if gpu then
  model, input = model:cuda(), input:cuda()
end
local output = model:forward(input)
local total = model:backward(input, output:clone():fill(1)):sum()
assert(total == total, "Torch7 computed a gradient that is not a number")
print("warmed Torch7 on the " .. (gpu and "GPU" or "CPU"))
